waybill_test(engine waybill_engine spdlog::spdlog)
