// Makes each turn of each loop in the source file behind this header call lb_count_turn(), which
// may throw. That is the only way to end upstream's work on an input that is too slow for it.
// Every header that the source file includes must be included before this one.
#define for(...)   for (__VA_ARGS__) if (lb_count_turn(), false) {} else
#define while(...) while (lb_count_turn(), (__VA_ARGS__))
