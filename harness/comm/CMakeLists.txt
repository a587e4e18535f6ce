isograd_target(comm TORCH SOURCES communicator.cpp logged.cpp USES support)
isograd_target(comm_mpi TORCH SOURCES mpi/queue.cpp mpi/session.cpp USES comm MPI::MPI_CXX)
# A conda LibTorch shares its include folder with whatever MPI that environment has.
target_include_directories(comm_mpi SYSTEM BEFORE PRIVATE ${MPI_CXX_INCLUDE_DIRS})

if(isograd_has_cuda)
  isograd_target(comm_gpu TORCH SOURCES gpu.cpp gpu_cuda.cpp nccl/communicator.cpp nccl/in_flight.cpp nccl/side_stream.cpp
    USES comm isograd::cuda)
else()
  isograd_target(comm_gpu TORCH SOURCES gpu.cpp gpu_absent.cpp USES comm)
endif()
