foreach(folder support plan protocol comm kernels parallel faults trace telemetry bench judge measure worker python launch cli)
  add_subdirectory(${folder})
endforeach()
