# cmake -B build [-DRPC=rdmarpc [-DZEROCOPY=ON]] && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(file-example C)

set(RPC libtirpc CACHE STRING "The pkg-config name of the RPC library: libtirpc or rdmarpc")
option(ZEROCOPY "Build the lines under #ifdef ZEROCOPY, which need rdmarpc")

find_package(PkgConfig REQUIRED)
pkg_check_modules(rpc REQUIRED IMPORTED_TARGET ${RPC})

function(rpcgen part output)
  add_custom_command(OUTPUT ${output} DEPENDS file.x WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    COMMAND rpcgen -M ${part} file.x > "${PROJECT_BINARY_DIR}/${output}" VERBATIM)
endfunction()
rpcgen(-h file.h)
rpcgen(-c file_xdr.c)
rpcgen(-l file_clnt.c)
rpcgen(-m file_svc.c)

add_library(protocol STATIC file.h file_xdr.c)
target_include_directories(protocol PUBLIC "${PROJECT_BINARY_DIR}")
target_compile_definitions(protocol PUBLIC $<$<BOOL:${ZEROCOPY}>:ZEROCOPY>)
target_link_libraries(protocol PUBLIC PkgConfig::rpc)

add_executable(file-server server.c file_svc.c)
add_executable(file-client client.c file_clnt.c)
target_link_libraries(file-server protocol)
target_link_libraries(file-client protocol)
