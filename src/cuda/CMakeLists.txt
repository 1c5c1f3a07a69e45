waybill_module(cuda USES device)
