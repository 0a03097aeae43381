#include "images.h"

#include <ctype.h>
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os.h"
#include "reach/libc.h"

#define UNREADABLE ((struct aq_image){.uses_heap = true, .unreadable = true})
/* More than any card has, and small enough to add and multiply without overflow. */
#define ABSURD ((int64_t)1 << 48)
/* Unpacking takes about 1 ms for each MiB, which frameworks' large collections of kernels should not pay twice. */
#define LARGEST_TO_UNPACK (8 * AQ_MIB)

struct span {
    const char *start;
    size_t length;
};

/* Empty unless all of it lies within `whole`. */
static struct span part_of(struct span whole, uint64_t offset, uint64_t length) {
    bool inside = offset <= whole.length && length <= whole.length - offset;
    return inside ? (struct span){whole.start + offset, length} : (struct span){whole.start, 0};
}

static bool copy_from(struct span whole, uint64_t offset, void *out, size_t size) {
    struct span part = part_of(whole, offset, size);
    if (part.length) memcpy(out, part.start, size);
    return part.length;
}

static bool begins_with(struct span text, const char *prefix) {
    return strlen(prefix) <= text.length && strncmp(text.start, prefix, strlen(prefix)) == 0;
}

static bool is_word(struct span text, const char *word) { return text.length == strlen(word) && begins_with(text, word); }

static void add_bytes(int64_t *sum, uint64_t bytes) { *sum = aq_min(*sum + (bytes < ABSURD ? (int64_t)bytes : ABSURD), ABSURD); }

/* PTX */

static void skip(struct span *text, size_t count) { *text = (struct span){text->start + count, text->length - count}; }

static void skip_past(struct span *text, size_t opening, const char *closing) {
    const char *end = memmem(text->start + opening, text->length - opening, closing, strlen(closing));
    skip(text, end ? (size_t)(end - text->start) + strlen(closing) : text->length);
}

static bool in_word(char c) { return isalnum((unsigned char)c) || c == '.' || c == '_' || c == '$' || c == '%' || c == ':'; }

/* A word or one mark, outside comments and strings. Empty at the end. */
static struct span next_token(struct span *text) {
    while (text->length) {
        char first = text->start[0];
        if (first == '/' && begins_with(*text, "//")) skip_past(text, 2, "\n");
        else if (first == '/' && begins_with(*text, "/*")) skip_past(text, 2, "*/");
        else if (first == '"') skip_past(text, 1, "\"");
        else if (isspace((unsigned char)first)) skip(text, 1);
        else break;
    }
    struct span token = {text->start, text->length > 0};
    while (token.length < text->length && in_word(token.start[0]) && in_word(token.start[token.length])) token.length++;
    skip(text, token.length);
    return token;
}

static uint64_t number_in(struct span token, size_t offset) {
    char digits[24] = "";
    memcpy(digits, token.start + offset, (size_t)aq_min((int64_t)(token.length - offset), sizeof digits - 1));
    return strtoull(digits, NULL, 0);
}

static uint64_t times(uint64_t a, uint64_t b) { return b && a > ABSURD / b ? ABSURD : a * b; }

/* Reads what follows `.global`, such as `.attribute(.managed) .align 4 .v2 .f32 a[16][4], b[8]`. */
static void read_variables(struct span *text, struct aq_image *image) {
    uint64_t element = 1, count = 1;
    int64_t *sum = &image->globals;
    for (struct span token; (token = next_token(text)).length && !strchr(";={", token.start[0]);) {
        if (is_word(token, ".managed")) {
            sum = &image->managed;
        } else if (token.start[0] == '.' && token.length > 2 && isdigit((unsigned char)token.start[2])) {
            element = times(element, number_in(token, 2) / (token.start[1] == 'v' ? 1 : 8));
        } else if (token.start[0] == '[') {
            count = times(count, number_in(next_token(text), 0));
        } else if (token.start[0] == ',') {
            add_bytes(sum, times(element, count));
            count = 1;
        }
    }
    add_bytes(sum, times(element, count));
}

static struct aq_image read_ptx(struct span text) {
    struct aq_image image = {0};
    text.length = strnlen(text.start, text.length);
    if (!is_word(next_token(&text), ".version")) return UNREADABLE;
    for (struct span before = {0}, token; (token = next_token(&text)).length; before = token) {
        if (is_word(token, ".global") && !is_word(before, ".extern") && !is_word(before, ".ptr"))
            read_variables(&text, &image);
        image.uses_heap |= is_word(token, "malloc") || is_word(token, "__nv_aligned_device_malloc");
    }
    return image;
}

/* Cubins, which are ELF files */

enum { CUDA_MACHINE = 190, MANAGED_SYMBOL = 4 };

static bool read_section(struct span file, const Elf64_Ehdr *head, size_t index, Elf64_Shdr *section) {
    return index < head->e_shnum && copy_from(file, head->e_shoff + index * sizeof *section, section, sizeof *section);
}

static struct span name_in(struct span file, const Elf64_Shdr *strings, uint32_t offset) {
    struct span table = part_of(file, strings->sh_offset, strings->sh_size);
    struct span name = part_of(table, offset, table.length - offset);
    return (struct span){name.start, strnlen(name.start, name.length)};
}

static void read_symbols(struct span file, const Elf64_Shdr *table, const Elf64_Shdr *strings, struct aq_image *image) {
    struct span symbols = part_of(file, table->sh_offset, table->sh_size);
    Elf64_Sym symbol;
    for (size_t offset = 0; copy_from(symbols, offset, &symbol, sizeof symbol); offset += sizeof symbol) {
        if (symbol.st_shndx == SHN_UNDEF) {
            struct span name = name_in(file, strings, symbol.st_name);
            image->uses_heap |= is_word(name, "malloc") || is_word(name, "__nv_aligned_device_malloc");
        } else if (ELF64_ST_TYPE(symbol.st_info) == STT_OBJECT && symbol.st_other & MANAGED_SYMBOL) {
            add_bytes(&image->managed, symbol.st_size);
        }
    }
}

static struct aq_image read_cubin(struct span file) {
    Elf64_Ehdr head;
    Elf64_Shdr names, section, strings;
    struct aq_image image = {0};
    if (!copy_from(file, 0, &head, sizeof head) || head.e_ident[EI_CLASS] != ELFCLASS64 || head.e_machine != CUDA_MACHINE ||
        !read_section(file, &head, head.e_shstrndx, &names))
        return UNREADABLE;
    for (size_t index = 0; read_section(file, &head, index, &section); index++) {
        if (section.sh_type == SHT_SYMTAB && read_section(file, &head, section.sh_link, &strings))
            read_symbols(file, &section, &strings, &image);
        else if (section.sh_flags & SHF_WRITE && begins_with(name_in(file, &names, section.sh_name), ".nv.global"))
            add_bytes(&image.globals, section.sh_size);
    }
    image.globals = aq_max(image.globals - image.managed, 0);
    return image;
}

static struct aq_image read_code(struct span code) { return begins_with(code, ELFMAG) ? read_cubin(code) : read_ptx(code); }

/* Fat binaries, as nvcc writes them */

#define WRAPPER_MAGIC "\xb1\x43\x62\x46"
#define FAT_MAGIC "\x50\xed\x55\xba"

struct wrapper {
    uint32_t magic, version;
    const char *fat_binary;
};

struct fat_head {
    uint32_t magic;
    uint16_t version, length;
    uint64_t entries_length;
};

struct entry {
    uint16_t kind, version;
    uint32_t length;
    uint64_t code_length;
    uint32_t packed_length, unused[2], architecture, name[2];
    uint64_t flags, reserved, unpacked_length;
};

enum { PTX_ENTRY = 1, CUBIN_ENTRY = 2, PACKED_BY_LZ4 = 0x2000, PACKED_BY_ZSTD = 0x8000 };

static int (*_Atomic lz4)(const char *packed, char *out, int packed_length, int room);
static size_t (*_Atomic zstd)(char *out, size_t room, const char *packed, size_t packed_length);

static void *find_unpacker(Lmid_t *namespace, const char *name, const char *function) {
    void *library = AQ_GLIBC(dlmopen)(*namespace, name, RTLD_LAZY);
    if (library) dlinfo(library, RTLD_DI_LMID, namespace);
    void *found = library ? AQ_GLIBC(dlsym)(library, function) : NULL;
    dlerror(); /* the program must not find our failed lookups there */
    return found;
}

/* In a namespace of their own, or the program would be given the system's in place of newer ones that it brings. */
void aq_find_unpackers(void) {
    static atomic_flag tried = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&tried)) return;
    Lmid_t namespace = LM_ID_NEWLM;
    lz4 = (int (*)(const char *, char *, int, int))find_unpacker(&namespace, "liblz4.so.1", "LZ4_decompress_safe");
    zstd = (size_t (*)(char *, size_t, const char *, size_t))find_unpacker(&namespace, "libzstd.so.1", "ZSTD_decompress");
}

static bool unpack(const struct entry *entry, struct span packed, char *out) {
    size_t length = entry->unpacked_length;
    if (entry->flags & PACKED_BY_LZ4) return lz4 && length == (size_t)lz4(packed.start, out, (int)packed.length, (int)length);
    return zstd && length == zstd(out, length, packed.start, packed.length);
}

static struct aq_image read_entry(const struct entry *entry, struct span code) {
    if (!(entry->flags & (PACKED_BY_LZ4 | PACKED_BY_ZSTD))) return read_code(code);
    char *unpacked = entry->unpacked_length <= LARGEST_TO_UNPACK ? malloc(entry->unpacked_length) : NULL;
    bool readable = unpacked && unpack(entry, part_of(code, 0, entry->packed_length), unpacked);
    struct aq_image image = readable ? read_code((struct span){unpacked, entry->unpacked_length}) : UNREADABLE;
    free(unpacked);
    return image;
}

/* As the driver chooses: the newest cubin of the card's generation, or else the newest PTX. 0 is of no use. */
static uint32_t merit(const struct entry *entry, uint32_t architecture) {
    if (entry->architecture > architecture) return 0;
    if (entry->kind == CUBIN_ENTRY && entry->architecture / 10 == architecture / 10) return architecture + entry->architecture;
    return entry->kind == PTX_ENTRY ? entry->architecture : 0;
}

static struct aq_image read_fat_binary(struct span file, uint32_t architecture) {
    struct fat_head head;
    if (!copy_from(file, 0, &head, sizeof head) || head.version != 1) return UNREADABLE;
    struct span entries = part_of(file, head.length, head.entries_length), best_code = {0};
    struct entry entry, best = {0};
    while (copy_from(entries, 0, &entry, sizeof entry) && entry.length >= sizeof entry) {
        struct span code = part_of(entries, entry.length, entry.code_length);
        if (!code.length) break;
        if (merit(&entry, architecture) > merit(&best, architecture)) {
            best = entry;
            best_code = code;
        }
        skip(&entries, entry.length + code.length);
    }
    return best_code.length ? read_entry(&best, best_code) : UNREADABLE;
}

struct aq_image aq_read_image(const void *bytes, size_t length, int architecture) {
    struct span image = {bytes, bytes ? length : 0};
    struct wrapper wrapper;
    /* The runtime's wrapper holds an address, so it cannot come from a file. */
    if (length == AQ_UNKNOWN_LENGTH && begins_with(image, WRAPPER_MAGIC) && copy_from(image, 0, &wrapper, sizeof wrapper))
        image.start = wrapper.fat_binary;
    if (!image.start) return UNREADABLE;
    return begins_with(image, FAT_MAGIC) ? read_fat_binary(image, (uint32_t)architecture) : read_code(image);
}

struct aq_image aq_read_image_file(const char *path, int architecture) {
    struct stat file;
    /* Opening a pipe would take from it what the driver is about to read. */
    int fd = path && stat(path, &file) == 0 && S_ISREG(file.st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0) return UNREADABLE;
    void *bytes = mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    close(fd);
    if (bytes == MAP_FAILED) return UNREADABLE;
    struct aq_image image = aq_read_image(bytes, (size_t)file.st_size, architecture);
    munmap(bytes, (size_t)file.st_size);
    return image;
}
