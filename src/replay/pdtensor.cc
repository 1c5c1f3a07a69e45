#include "replay/pdtensor.h"

namespace waybill {
namespace {

std::string Opcode(char code, size_t argument) {
  std::string bytes(1, code);
  for (int shift = 0; shift < 32; shift += 8) bytes += static_cast<char>(argument >> shift);
  return bytes;
}

}  // namespace

std::string PdtensorHeader(std::span<const size_t> shape, const IdType& type) {
  std::string header = "\x80\x04";  // Protocol 4.
  header += "cnumpy\nndarray\n((";  // GLOBAL; a MARK for the arguments, and one for the shape.
  size_t bytes = type.bytes;
  for (const size_t extent : shape) {
    header += Opcode('J', extent);  // BININT
    bytes *= extent;
  }
  header += 't';                                  // TUPLE
  header += Opcode('X', type.descriptor.size());  // BINUNICODE
  header += type.descriptor;
  header += "cbuiltins\nbytearray\n";
  return header + Opcode('B', bytes);  // BINBYTES
}

}  // namespace waybill
