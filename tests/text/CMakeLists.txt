include(jinja.cmake OPTIONAL)
