// The driver's two compiler libraries. The simulation compiles nothing, but whatever hands a driver
// to a container must find these and read their SONAMEs.
typedef int intentionally_empty;
