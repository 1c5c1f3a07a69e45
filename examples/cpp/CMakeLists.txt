cmake_minimum_required(VERSION 3.28)
project(rollout LANGUAGES CXX)

find_package(waybill 0.1 CONFIG REQUIRED)

add_executable(rollout rollout.cc)
target_link_libraries(rollout PRIVATE waybill::waybill)
