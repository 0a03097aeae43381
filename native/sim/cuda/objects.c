#include "driver.h"

static struct object *in_use[KINDS], *spare[KINDS];

void *resized(void *memory, size_t size) {
  memory = realloc(memory, size ? size : 1);
  if (!memory) abort();
  return memory;
}

char *text_copy(const char *text, size_t length) {
  char *copy = memcpy(resized(NULL, length + 1), text, length);
  copy[length] = 0;
  return copy;
}

void *object_new(enum kind kind, size_t size, CUcontext context) {
  struct object *object = spare[kind];
  if (object) spare[kind] = object->previous;
  else object = resized(NULL, size);
  memset(object, 0, size);
  *object = (struct object){.kind = kind, .context = context, .next = in_use[kind]};
  if (object->next) object->next->previous = object;
  return in_use[kind] = object;
}

void object_free(void *handle) {
  struct object *object = handle;
  enum kind kind = object->kind;
  if (object->previous) object->previous->next = object->next;
  else in_use[kind] = object->next;
  if (object->next) object->next->previous = object->previous;
  object->kind = FREED;
  object->previous = spare[kind];
  spare[kind] = object;
}

void *object_first(enum kind kind) { return in_use[kind]; }
