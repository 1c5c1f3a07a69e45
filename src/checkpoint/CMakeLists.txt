waybill_module(checkpoint USES base PRIVATE CURL::libcurl indicators::indicators spdlog::spdlog)
