waybill_module(cpu USES base quant device PRIVATE fmt::fmt hwy::hwy Threads::Threads)
