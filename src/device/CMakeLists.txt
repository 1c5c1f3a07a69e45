waybill_module(device USES base quant)
