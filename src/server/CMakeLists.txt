waybill_module(server USES engine replay text
               PRIVATE Boost::headers prometheus-cpp::core spdlog::spdlog)
