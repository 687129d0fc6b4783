/* roomd's part in saving and restoring a room that has a kernel of its own.
 *
 * Between a FREEZE frame and a THAW frame roomd sends nothing, so no frame is in flight and the
 * host can save the kernel. A restored room wakes up in that same state. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "roomd.h"

extern char __ehdr_start[], _edata[]; /* the linker's names for the ends of what is read from the file */
bool is_frozen;
static int vm_daemon = -1; /* a socket to guest/boot/daemon.c, which must freeze and thaw too */

/* In a VM, guest/boot passes that socket as stdout. */
int connect_vm_daemon(void) {
    struct stat output;
    if (fstat(1, &output)) return -1;
    if (!S_ISSOCK(output.st_mode)) return 0;
    vm_daemon = dup(1);
    /* While the daemon is frozen, no page of this program could be read again. */
    return vm_daemon < 0 ? -1 : mlock(__ehdr_start, (size_t)(_edata - __ehdr_start));
}

/* The host that restored the room knows none of its streams. Commands are announced to it, and
 * relays and file calls end. */
static void reset_streams(void) {
    close_listeners();
    reset_resolver();
    for (struct stream *stream = streams; stream; stream = stream->next) {
        if (stream->reported) continue;
        stream->credit = WINDOW;
        stream->sync_wanted = false;
        if (!stream->pid) {
            close_relay(stream);
            close_slot(&stream->input);
            stream->reported = true;
        } else if (stream->is_builtin) {
            if (!stream->exited) kill(stream->pid, SIGKILL);
            stream->reported = true;
        } else {
            send_word(stream->id, RESTORED, (uint32_t)stream->pending_size);
        }
    }
    forget_disk_report();
}

/* The frame's argument is 1 in the first FREEZE after a restore. */
void freeze_or_thaw(const struct frame *frame) {
    char error = 0;
    is_frozen = frame->kind == FREEZE;
    if (frame->argument) reset_streams();
    /* Only a VM keeps what was written through a shared mapping from the host. */
    if (vm_daemon >= 0 && is_frozen && frame->size && *frame->payload == TO_FLUSH) sync();
    if (vm_daemon >= 0 && (write(vm_daemon, frame->payload, frame->size) < 1 || read(vm_daemon, &error, 1) < 1))
        _exit(EXIT_FAILED);
    send_word(0, SYNC, (unsigned char)error);
}
