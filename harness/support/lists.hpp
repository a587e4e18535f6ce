#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace isograd {

using Strings = std::vector<std::string>;

template <class Items, class Value>
bool contains(const Items& items, const Value& value) {
  return std::find(std::begin(items), std::end(items), value) != std::end(items);
}

template <class Item, class More = std::initializer_list<Item>>
void append(std::vector<Item>& items, const More& more) {
  items.insert(items.end(), std::begin(more), std::end(more));
}

}  // namespace isograd
