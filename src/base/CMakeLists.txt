waybill_module(base PUBLIC fmt::fmt Threads::Threads nlohmann_json::nlohmann_json)
