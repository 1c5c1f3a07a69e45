waybill_module(checkpoint USES base quant
               PRIVATE CURL::libcurl indicators::indicators spdlog::spdlog)
