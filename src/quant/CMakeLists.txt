waybill_module(quant USES base)
