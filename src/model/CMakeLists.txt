waybill_module(model USES checkpoint device text PRIVATE spdlog::spdlog)
