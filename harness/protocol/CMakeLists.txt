isograd_target(protocol SOURCES flight_record.cpp USES support)
