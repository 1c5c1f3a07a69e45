waybill_test(cache waybill_cache)
