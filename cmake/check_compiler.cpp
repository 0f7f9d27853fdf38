// Compiles only with a supported compiler. Clang uses the libstdc++ of whichever GCC it finds, so both are checked.
#include <version>

#if defined(__clang__) ? __clang_major__ < 22 : __GNUC__ < 16
#error Tilewright needs GCC 16 or later, or Clang 22 or later. Set CXX to one of them.
#elif _GLIBCXX_RELEASE < 16
#error Tilewright needs the libstdc++ of GCC 16 or later. For Clang, add --gcc-install-dir=DIRECTORY to CXXFLAGS.
#endif

int main() {}
