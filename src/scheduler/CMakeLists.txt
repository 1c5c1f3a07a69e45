waybill_module(scheduler USES base cache device replay text)
