waybill_test(server waybill_server)
