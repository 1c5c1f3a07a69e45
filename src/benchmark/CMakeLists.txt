waybill_module(benchmark USES cpu engine model PRIVATE CURL::libcurl)
