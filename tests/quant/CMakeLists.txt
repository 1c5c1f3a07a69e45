waybill_test(quant waybill_quant)
