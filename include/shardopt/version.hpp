#pragma once

// Macros, so that #if can test them. CMake reads the project's version from here.
// NOLINTBEGIN(modernize-macro-to-enum)
#define SHARDOPT_VERSION_MAJOR 0
#define SHARDOPT_VERSION_MINOR 3
#define SHARDOPT_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)
