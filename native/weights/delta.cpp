#include "weights/delta.h"

#include <algorithm>
#include <array>
#include <vector>

#include "weights/prefetch.h"

namespace tensorway {
namespace {

struct [[gnu::packed]] Header {
  u32 count;
  u8 width, gap_order, step_order;
};

// Chooses the order of a Golomb code from the lengths of the numbers that it is for.
class Lengths {
 public:
  void add(u32 number) { ++counts_[std::bit_width(number)]; }

  u8 best_order() const {
    std::array<u64, 32> bits{};
    for (int order = 0; order < 32; ++order) {
      for (int length = 0; length <= 32; ++length) {
        // Twice the code's length. Adding 2^order carries into a new bit always, or for longer numbers now and then.
        int extra = length - order;
        bits[order] +=
            counts_[length] * (2 * (order + 1) + (extra <= 0 ? 0 : 4 * (extra - 1) + (8 >> std::min(extra, 4))));
      }
    }
    return std::ranges::min_element(bits) - bits.begin();
  }

 private:
  std::array<u64, 33> counts_{};
};

class BitWriter {
 public:
  explicit BitWriter(char* out) : out_(out) {}

  // As many zeros as the number has bits beyond `order`, a one, and the bits below its highest.
  void write(u32 number, int order) {
    u64 shifted = number + (u64{1} << order);
    int bits = std::bit_width(shifted) - 1;
    put(u64{1} << (bits - order), bits - order + 1);
    put(shifted ^ (u64{1} << bits), bits);
  }

  char* end() const { return out_ + (used_ > 0); }

 private:
  void put(u64 value, int bits) {
    pending_ |= value << used_;
    used_ += bits;
    std::memcpy(out_, &pending_, sizeof pending_);
    out_ += used_ / 8;
    pending_ >>= used_ / 8 * 8;
    used_ %= 8;
  }

  char* out_;
  u64 pending_ = 0;
  int used_ = 0;
};

class BitReader {
 public:
  explicit BitReader(std::span<const u8> bytes) : bytes_(bytes) {}

  u32 read(int order) {
    int zeros = std::countr_zero(peek()), bits = zeros + order;
    if (bits > 32) return failed_ = true;
    position_ += zeros + 1;
    u64 top = u64{1} << bits, shifted = top | (peek() & (top - 1));
    position_ += bits;
    return shifted - (u64{1} << order);
  }

  bool ended_well() const { return !failed_ && (position_ + 7) / 8 == bytes_.size(); }

 private:
  u64 peek() const {
    u64 at = position_ / 8, word = 0;
    if (at + sizeof word <= bytes_.size()) {
      word = load<u64>(bytes_.data() + at);
    } else if (at < bytes_.size()) {
      std::memcpy(&word, bytes_.data() + at, bytes_.size() - at);
    }
    return word >> position_ % 8;
  }

  std::span<const u8> bytes_;
  u64 position_ = 0;
  bool failed_ = false;
};

bool lines_differ(const u8* one, const u8* other) {
  using Pair = u64 __attribute__((vector_size(16)));
  Pair bits{};
  for (u64 at = 0; at < kLineBytes; at += sizeof bits) bits |= load<Pair>(one + at) ^ load<Pair>(other + at);
  return bits[0] | bits[1];
}

template <class Element>
std::optional<std::string> find(const u8* before, const u8* after, u64 size, u64 most_bytes) {
  constexpr u64 kElementBits = 8 * sizeof(Element), kPassLines = 256;
  struct Change {
    u32 gap, step;
  };
  std::vector<Change> changes;
  Lengths gaps, steps;
  u64 next = 0, least_bits = 0;
  auto note = [&](u64 index) {
    u64 at = index * sizeof(Element);
    std::int64_t change = std::make_signed_t<Element>(load<Element>(after + at) - load<Element>(before + at));
    Change found{u32(index - next), u32(change > 0 ? 2 * change - 1 : -2 * change - 2)};
    changes.push_back(found);
    gaps.add(found.gap), steps.add(found.step);
    least_bits += 2 + std::bit_width(found.step);
    next = index + 1;
  };
  auto differences = [&](u64 at) { return load<u64>(before + at) ^ load<u64>(after + at); };

  u64 lines = size / kLineBytes;
  for (u64 start = 0; start < lines; start += kPassLines) {
    // The lines that differ and then their words are listed without branches, since they are as good as random.
    u32 line_at[kPassLines], word_at[kPassLines * kLineBytes / sizeof(u64)], line_count = 0, word_count = 0;
    for (u64 at = start * kLineBytes, end = std::min(lines, start + kPassLines) * kLineBytes; at < end;
         at += kLineBytes) {
      prefetch_ahead(before + at), prefetch_ahead(after + at);
      line_at[line_count] = at;
      line_count += lines_differ(before + at, after + at);
    }
    for (u64 line : std::span(line_at, line_count)) {
      for (u64 offset = 0; offset < kLineBytes; offset += sizeof(u64)) {
        word_at[word_count] = line + offset;
        word_count += differences(line + offset) != 0;
      }
    }
    for (u64 at : std::span(word_at, word_count)) {
      for (u64 bits = differences(at); bits;) {
        u64 element = std::countr_zero(bits) / kElementBits;
        note(at / sizeof(Element) + element);
        bits &= ~(u64{Element(~0)} << element * kElementBits);
      }
    }
    if (least_bits / 8 > most_bytes) return std::nullopt;
  }
  for (u64 index = lines * kLineBytes / sizeof(Element); index < size / sizeof(Element); ++index) {
    if (std::memcmp(before + index * sizeof(Element), after + index * sizeof(Element), sizeof(Element))) note(index);
  }

  Header header{u32(changes.size()), sizeof(Element), gaps.best_order(), steps.best_order()};
  constexpr u64 kMostChangeBytes = 32;  // two codes of 65 bits, and the word that the writer stores past them
  std::string delta(std::min(sizeof header + changes.size() * kMostChangeBytes, most_bytes) + kMostChangeBytes, 0);
  std::memcpy(delta.data(), &header, sizeof header);
  BitWriter writer(delta.data() + sizeof header);
  auto fits = [&] { return u64(writer.end() - delta.data()) <= most_bytes; };
  for (u64 i = 0; i < changes.size() && fits(); ++i) {
    writer.write(changes[i].gap, header.gap_order);
    writer.write(changes[i].step, header.step_order);
  }
  if (!fits()) return std::nullopt;
  delta.resize(writer.end() - delta.data());
  return delta;
}

template <class Element>
bool apply(std::span<u8> data, Header header, BitReader reader, bool undo) {
  constexpr u64 kAhead = 64;
  u64 next = 0;
  for (u64 left = header.count; left;) {
    // Each change lies in another line of memory, so several are fetched while the next are decoded.
    u8* places[kAhead];
    Element changes[kAhead];
    u64 count = std::min(left, kAhead);
    for (u64 i = 0; i < count; ++i) {
      u64 index = next + reader.read(header.gap_order);
      if (index >= data.size() / sizeof(Element)) return false;
      __builtin_prefetch(places[i] = data.data() + index * sizeof(Element), 1);
      u32 step = reader.read(header.step_order), magnitude = step / 2 + 1;
      changes[i] = step % 2 != undo ? magnitude : -magnitude;
      next = index + 1;
    }
    for (u64 i = 0; i < count; ++i) {
      Element element = load<Element>(places[i]) + changes[i];
      std::memcpy(places[i], &element, sizeof element);
    }
    left -= count;
  }
  return reader.ended_well();
}

}  // namespace

std::optional<std::string> find_delta(std::span<const u8> before, std::span<const u8> after, u64 width,
                                      u64 most_bytes) {
  auto loop = width == 1 ? find<u8> : width == 2 ? find<u16> : find<u32>;
  return loop(before.data(), after.data(), after.size(), most_bytes);
}

bool apply_delta(std::span<u8> data, std::span<const u8> delta, bool undo) {
  if (delta.size() < sizeof(Header)) return false;
  auto header = load<Header>(delta.data());
  if (header.gap_order >= 32 || header.step_order >= 32) return false;
  auto loop = header.width == 1 ? apply<u8> : header.width == 2 ? apply<u16> : header.width == 4 ? apply<u32> : nullptr;
  return loop && loop(data, header, BitReader(delta.subspan(sizeof header)), undo);
}

}  // namespace tensorway
