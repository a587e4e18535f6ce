isograd_target(support SOURCES *.cpp USES ZLIB::ZLIB $<$<BOOL:${iconv_library}>:${iconv_library}>)
