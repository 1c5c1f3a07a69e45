waybill_test(replay waybill_replay)
