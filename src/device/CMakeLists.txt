waybill_module(device USES base image quant)
