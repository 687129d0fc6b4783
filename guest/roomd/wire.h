/* The frames between the host and roomd. sandroom/protocol/frames.py is the other end. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum {
    PROTOCOL_VERSION = 1,
    HEADER_SIZE = 10, /* u32 payload size, u32 stream, u8 kind, u8 argument; little-endian */
    MAX_PAYLOAD = 36 << 20,
    MAX_CHUNK = 64 << 10,
    WINDOW = 512 << 10, /* bytes that either side may send on a stream before more credit */
};

enum kind {
    SPAWN = 1, ADOPT, INPUT, INPUT_END, CREDIT, SIGNAL, RESIZE, SYNC, SOCKET, RELAY, FREEZE, THAW, SUDO, PROBE,
    OOM_SCORE, KILL_LARGEST,
    HELLO = 64, STARTED, OUTPUT, EXITED, FAILED, OOM_KILLED, DISK_USED, RESTORED,
    LOOKUP = 96, /* both ways: see resolver.c */
};

/* The argument of a SOCKET or RELAY frame. */
enum socket_flag {
    IPV6 = 1,       /* it is on ::1, and not on 127.0.0.1 */
    LISTENS = 2,    /* it listens on the port, and does not dial it */
    REDIRECTED = 4, /* a relay's output begins with the sockaddr that the client had dialled */
};

enum spawn_flag {
    PTY = 1,
    DUPLEX = 2,        /* stdin is a socket, on which the process can also answer */
    BUILTIN = 4,       /* argv names a file call in files.c */
    ANNOUNCE = 8,      /* roomd sends the process id in a STARTED frame */
    PASSED_STDIN = 16, /* stdin is a descriptor that the host passed */
    UNTAGGED = 32,     /* the process does not get the tag of tree.c */
    PASSED_MORE = 64,  /* the host passed `rows` more descriptors, which become 3 and up */
    GROUPS = 128,      /* the process gets its user's groups from /etc/group */
};
/* TO_RECENT also kills what the process has started since its last input. TO_MARKED signals the
 * process alone, and kills what it has started under the mark in the frame's second word, unless that is 0. */
enum signal_scope { TO_GROUP, TO_TREE, TO_ROOM, TO_RECENT, TO_MARKED };
/* With this argument, a SYNC frame also asks for new pipes: see renew.c. The OUTPUT frames of the old
 * ones then have an argument that is higher by EARLIER. */
enum { RENEWS_PIPES = 1, EARLIER = 2 };
/* The one byte of a FREEZE frame. The SYNC that answers it holds 0, or the errno that prevents a save. */
enum freeze_purpose { TO_SAVE, TO_FLUSH };
/* The argument of a SUDO frame. sandroom/rooms/features/sudo.py describes them. */
enum sudo_mode { SUDO_REFUSING, SUDO_EVERYWHERE, SUDO_IF_INSTALLED, SUDO_FOR_SOME };

struct frame {
    uint32_t stream, size;
    uint8_t kind, argument;
    char *payload;
};

struct spawn {
    uint32_t flags, uid, gid, rows, columns;
    char *cwd, **argv, **envp; /* argv is allocated and holds envp; strings point into the frame */
    char *script;              /* the rest of the frame, which script.c offers to the process */
    size_t script_size;
};

/* Returns the bytes that the first frame takes, 0 if it is incomplete, or -1 if it is too large. */
long parse_frame(char *bytes, size_t size, struct frame *frame);
/* The index-th u32 of the payload, or 0 past its end. */
uint32_t frame_word(const struct frame *frame, size_t index);
/* Returns 0 or an errno. */
int parse_spawn(const struct frame *frame, struct spawn *spawn);
