waybill_module(cache USES base PRIVATE PkgConfig::xxhash)
