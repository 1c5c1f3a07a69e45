waybill_module(replay USES base cache PRIVATE Boost::headers PkgConfig::hiredis spdlog::spdlog)
