waybill_module(engine USES cpu cuda model parallel scheduler text
               PRIVATE Boost::headers spdlog::spdlog)
