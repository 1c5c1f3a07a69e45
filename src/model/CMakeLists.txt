waybill_module(model USES checkpoint device PRIVATE spdlog::spdlog)
