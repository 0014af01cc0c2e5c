// bcryptprimitives.dll, for Wine 8, which lacks it. Every Rust extension imports this function.
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* bytes, SIZE_T count) {
  return RtlGenRandom(bytes, count);
}
