// Included, on Windows, ahead of upstream's quantizer. It hands a UTF-8 path to std::ofstream, which
// would read it in the ANSI code page.
#include <filesystem>
#include <fstream>
#include <string>

namespace std {

struct lb_utf8_ofstream : ofstream {
    lb_utf8_ofstream() = default;
    lb_utf8_ofstream(const string & path, ios::openmode mode) : ofstream(filesystem::u8path(path), mode) {}
};

} // namespace std

#define ofstream lb_utf8_ofstream
