add_executable(tokenizer_driver tokenizer_driver.cc)
target_link_libraries(tokenizer_driver PRIVATE waybill_text)

include(jinja.cmake OPTIONAL)
