waybill_module(benchmark USES engine model PRIVATE CURL::libcurl)
