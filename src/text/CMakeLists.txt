waybill_module(text USES base PRIVATE PkgConfig::pcre2 PkgConfig::utf8proc)
