waybill_module(text USES base
               PRIVATE Boost::headers PkgConfig::pcre2 PkgConfig::utf8proc ${SENTENCEPIECE_LIBRARY})
