waybill_test(cli waybill_cli)
