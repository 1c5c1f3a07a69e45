waybill_test(engine waybill_engine waybill_thread_transport spdlog::spdlog)
