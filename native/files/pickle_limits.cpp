#include "files/pickle_limits.h"

#include <algorithm>
#include <charconv>
#include <vector>

#include "base.h"

namespace tensorway {
namespace {

constexpr u64 kMaxDepth = 1000;
constexpr u64 kMaxRepeatedItems = 20'000'000;
// Beyond a few times the pickle's own size: a tensor's bytes pass through several calls.
constexpr u64 kMaxCopiedBytes = 1024 * kMiB;
constexpr u64 kCopiesOfItself = 8;

struct Stop {
  std::string_view excess;
};

// A value, as it would be with all that it shares written out.
struct Value {
  u64 items = 1, bytes = 0;
  u32 depth = 0;
  bool is_held = false;
};

class Machine {
 public:
  explicit Machine(std::string_view data) : rest_(data), size_(data.size()) {}

  void run() {
    for (char opcode; (opcode = take(1)[0]) != '.';) step(opcode);
    if (frame_left_) throw Stop{"ends inside a frame"};
  }

 private:
  void step(char opcode) {
    switch (opcode) {
        // clang-format off
      case 'N': case '\x88': case '\x89': case ')': case ']': case '}': case '\x8f': case '\x97': return plain(0);
      case 'K': case '\x82': return plain(1);
      case 'M': case '\x83': return plain(2);
      case 'J': case '\x84': return plain(4);
      case 'G': return plain(8);
      case 'I': case 'L': return integer(line().size());
      case '\x8a': return integer(sized(1));
      case '\x8b': return integer(sized(4));
      case 'F': case 'S': case 'V': case 'P': return text(line().size());
      case 'C': case 'U': case '\x8c': return text(sized(1));
      case 'B': case 'T': case 'X': return text(sized(4));
      case '\x8d': case '\x8e': case '\x96': return text(sized(8));
      case 'c': line(); line(); return plain(0);
      case '(': return marks_.push_back(stack_.size());
      case 't': case 'l': case 'd': case '\x91': return build(since_mark());
      case '\x85': return build(1);
      case '\x86': case '\x93': return build(2);
      case '\x87': return build(3);
      case 'a': return fill(1);
      case 's': return fill(2);
      case 'e': case 'u': case '\x90': return fill(since_mark());
      case 'b': charge(1); return fill(1);
      case 'Q': return call(1);
      case 'R': case '\x81': return call(2);
      case '\x92': return call(3);
      case 'i': line(); line(); return call(since_mark());
      case 'o': return call(since_mark());
      case 'p': return remember(decimal());
      case 'q': return remember(number(1));
      case 'r': return remember(number(4));
      case '\x94': return remember(remembered_);
      case 'g': return recall(decimal());
      case 'h': return recall(number(1));
      case 'j': return recall(number(4));
      case '2': return repeat(top());
      case '0': return drop(!marks_.empty() && marks_.back() == stack_.size() ? since_mark() : 1);
      case '1': return drop(since_mark());
      case '\x80': take(1); return;
      case '\x95': return frame(number(8));
      case '\x98': return;
      default: throw Stop{"has an unknown opcode"};
        // clang-format on
    }
  }

  std::string_view take(u64 size) {
    if (size > rest_.size()) throw Stop{"declares more bytes than it has"};
    // The unpickler would skip to the frame's end, and so read other opcodes than these.
    if (frame_left_ && size > frame_left_) throw Stop{"has a value across the end of a frame"};
    frame_left_ -= std::min(size, frame_left_);
    std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  void frame(u64 size) {
    if (frame_left_ || size > rest_.size()) throw Stop{"has a frame that does not fit"};
    frame_left_ = size;
  }

  std::string_view line() { return take(std::min(rest_.find('\n'), rest_.size()) + 1); }

  u64 number(u64 width) {
    u64 value = 0;
    std::memcpy(&value, take(width).data(), width);
    return value;
  }

  u64 decimal() {
    std::string_view digits = line();
    u64 value = 0;
    if (*std::from_chars(digits.begin(), digits.end(), value).ptr != '\n') throw Stop{"has a bad memo number"};
    return value;
  }

  u64 sized(u64 width) { return take(number(width)).size(); }

  void push(Value value) {
    stack_.push_back(values_.size());
    values_.push_back(value);
  }

  void plain(u64 argument_bytes) {
    take(argument_bytes);
    stack_.push_back(0);
  }

  // Unlike a string, an integer does not keep its hash.
  void integer(u64 bytes) { push({.items = 1 + bytes / 8}); }
  void text(u64 bytes) { push({.bytes = bytes}); }

  void need(u64 count) const {
    if (count > stack_.size()) throw Stop{"takes more from its stack than it put there"};
  }

  // Value 0 stands for all plain ones, until one is shared or filled.
  u64 top() {
    need(1);
    if (!stack_.back()) {
      stack_.pop_back();
      push({});
    }
    return stack_.back();
  }

  u64 since_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) throw Stop{"lacks a mark"};
    u64 count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void drop(u64 count) {
    need(count);
    stack_.resize(stack_.size() - count);
  }

  Value gather(u64 count) {
    need(count);
    Value sum{.items = 0};
    for (; count--; stack_.pop_back()) {
      Value& part = values_[stack_.back()];
      part.is_held = true;
      sum = {sum.items + part.items, std::min(sum.bytes + part.bytes, u64{1} << 62),
             std::max(sum.depth, part.depth + 1)};
    }
    if (sum.depth > kMaxDepth) throw Stop{"nests to a depth of over 1,000"};
    return sum;
  }

  void build(u64 count) {
    Value value = gather(count);
    ++value.items;
    push(value);
  }

  void fill(u64 count) {
    Value added = gather(count);
    Value& value = values_[top()];
    value = {value.items + added.items, std::min(value.bytes + added.bytes, u64{1} << 62),
             std::max(value.depth, added.depth), value.is_held};
    // Those that hold it were weighed without these, so any call may be given them.
    if (value.is_held) late_items_ += added.items;
  }

  void charge(u64 count) {
    need(count);
    for (u64 at = stack_.size() - count; at < stack_.size(); ++at) {
      copied_bytes_ += values_[stack_[at]].bytes;
      if (copied_bytes_ > kMaxCopiedBytes + kCopiesOfItself * size_) throw Stop{"copies over 1 GiB of its own bytes"};
    }
    count_repeated(late_items_);
  }

  void call(u64 count) {
    charge(count);
    build(count);
  }

  void remember(u64 slot) {
    // The unpickler makes room for every slot up to this one.
    if (slot > size_) throw Stop{"has a memo larger than itself"};
    if (slot >= memo_.size()) memo_.resize(slot + 1);
    remembered_ += !memo_[slot];
    memo_[slot] = top();
  }

  void recall(u64 slot) {
    if (slot >= memo_.size() || !memo_[slot]) throw Stop{"has a bad memo number"};
    repeat(memo_[slot]);
  }

  void repeat(u64 value) {
    count_repeated(values_[value].items - 1);
    stack_.push_back(value);
  }

  void count_repeated(u64 items) {
    if ((repeated_items_ += items) > kMaxRepeatedItems) throw Stop{"repeats over 20 million items"};
  }

  std::string_view rest_;
  const u64 size_;
  std::vector<Value> values_{1};
  std::vector<u64> stack_, marks_, memo_;
  u64 frame_left_ = 0, remembered_ = 0, repeated_items_ = 0, late_items_ = 0, copied_bytes_ = 0;
};

}  // namespace

std::string_view pickle_excess(std::string_view data) {
  try {
    Machine(data).run();
  } catch (const Stop& stop) {
    return stop.excess;
  }
  return {};
}

}  // namespace tensorway
