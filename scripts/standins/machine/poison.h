// What fresh memory holds: a NaN as a float of any width, which not even a product with 0 hides, and an absurd index.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define POISON 0x7FFF7FFF

static inline void poison(void *memory, size_t size) {
  for (size_t at = 0; at < size / 2; at++) ((uint16_t *)memory)[at] = (uint16_t)POISON;
  if (size % 2) ((uint8_t *)memory)[size - 1] = (uint8_t)POISON;
}
