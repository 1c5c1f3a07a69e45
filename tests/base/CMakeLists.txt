waybill_test(base)
