waybill_module(engine USES cpu cuda model scheduler text PRIVATE spdlog::spdlog)
