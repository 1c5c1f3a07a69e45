// What passes between ranks. The first byte picks the kind of message.
#include "engine/ranks/messages.h"
#include "harness.h"
#include "parallel/group/commands.h"

namespace waybill::fuzz {
namespace {

template <class Message>
void CheckMessage(std::string_view bytes) {
  Message message;
  if (!Accepts<Error>([&] { message = wire::Take<Message>(bytes); })) return;
  const std::string encoded = wire::Encode(message);
  Require(wire::Encode(wire::Decode<Message>(encoded)) == encoded, "a message comes back the same");
  const auto cut = std::string_view(encoded).substr(0, encoded.size() - 1);
  Require(!Accepts<Error>([&] { wire::Decode<Message>(cut); }), "one that is cut is refused");
}

}  // namespace

void Run(std::string_view input) {
  constexpr std::array kChecks = {CheckMessage<Order>,
                                  CheckMessage<RankReport>,
                                  CheckMessage<control::Command>,
                                  CheckMessage<control::Outcome>,
                                  CheckMessage<RankCommand>,
                                  CheckMessage<std::vector<std::string>>};
  if (!input.empty()) kChecks[static_cast<uint8_t>(input[0]) % kChecks.size()](input.substr(1));
}

}  // namespace waybill::fuzz
