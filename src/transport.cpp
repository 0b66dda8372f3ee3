#include "shardopt/detail/comm/processes/transport_impl.hpp"
