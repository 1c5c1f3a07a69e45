waybill_module(image USES base
               PRIVATE fmt::fmt PkgConfig::crypto PkgConfig::jpeg PkgConfig::png)
