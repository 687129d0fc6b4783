/* roomd's part of guest/sudo: it starts a monitor as root for each client, and puts the client on the PATH. */
#include "sudo.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "child.h"

enum { FOLDER = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC, MAX_FOLDERS = 8 };
/* What a folder has under the name "sudo". A setuid one is the real thing, which cannot work in a room. */
enum occupant { NOTHING, OURS, SETUID, OTHER };
static int listener = -1;
/* With SUDO_FOR_SOME, the ids of the users who may become root, each between two spaces. */
static char sudoers[4096];
static bool is_for_all;

/* A new process would run on in a room that is paused, so its client waits. */
int sudo_listener(void) { return is_paused() ? -1 : listener; }

void close_sudo(void) { close_slot(&listener); }

static bool may_become_root(uid_t uid) {
    char word[16];
    sprintf(word, " %u ", uid);
    return is_for_all || strstr(sudoers, word);
}

static _Noreturn void become_monitor(int connection) {
    struct ucred client;
    char *argv[] = {SUDO_PROGRAM, MONITOR_OPTION, NULL};
    if (dup2(connection, 0) < 0 || syscall(SYS_close_range, 3, INT_MAX, 0)) _exit(1);
    /* The id is 0 for a process outside the room. With the client's tag, the command dies with its caller. */
    if (receive_sender(0, &client) || client.pid < 2 || copy_tag(client.pid)) _exit(1);
    if (!may_become_root(client.uid)) _exit(send(0, &(char){NOT_IN_SUDOERS}, 1, MSG_NOSIGNAL) < 0);
    struct spawn spawn = {.flags = UNTAGGED, .cwd = "/", .argv = argv, .envp = argv + 2};
    struct child child = {.spawn = &spawn, .fds = (int[]){0, 1, 2}, .fd_count = 3};
    find_groups(&child);
    become_child(&child);
}

void accept_sudo(void) {
    int connection = accept(listener, NULL, NULL);
    if (connection < 0) return;
    if (!fork_child()) become_monitor(connection);
    close(connection);
}

/* It follows no symlink, which could lead into a mount of the host's. */
static int open_folder(char *path, bool makes) {
    int folder = open("/", FOLDER);
    for (char *rest, *name = strtok_r(path, "/", &rest); name && folder >= 0; name = strtok_r(NULL, "/", &rest)) {
        int inner = openat(folder, name, FOLDER);
        if (inner < 0 && errno == ENOENT && makes && !mkdirat(folder, name, 0755)) inner = openat(folder, name, FOLDER);
        close(folder);
        folder = inner;
    }
    return folder;
}

static enum occupant find_occupant(int folder) {
    struct stat info;
    if (fstatat(folder, "sudo", &info, AT_SYMLINK_NOFOLLOW)) return NOTHING;
    if (is_sudo_link(folder, "sudo")) return OURS;
    return info.st_mode & S_ISUID ? SETUID : OTHER;
}

/* Layers leave these links out (layer_compare.c), so the folder keeps its time too. */
static void put_link(int folder) {
    struct stat before;
    if (fstat(folder, &before)) return;
    unlinkat(folder, "sudo", 0);
    if (!symlinkat(SUDO_PROGRAM, folder, "sudo")) futimens(folder, (struct timespec[]){before.st_atim, before.st_mtim});
}

/* The payload has the text for `sudoers`, and then the folders that a PATH usually has. Each ends with a NUL. */
static void put_links(const struct frame *frame) {
    int folders[MAX_FOLDERS], count = 0;
    bool has_own = false, is_everywhere = frame->argument == SUDO_EVERYWHERE || frame->argument == SUDO_FOR_SOME;
    char *end = frame->payload + frame->size, *first = frame->payload + strnlen(frame->payload, frame->size) + 1;
    for (char *path = first, *nul; path < end && count < MAX_FOLDERS && (nul = memchr(path, 0, (size_t)(end - path)));) {
        folders[count] = open_folder(path, is_everywhere && !strcmp(path, "/usr/bin"));
        if (folders[count] >= 0) count++;
        path = nul + 1;
    }
    for (int i = 0; i < count; i++) {
        enum occupant found = find_occupant(folders[i]);
        has_own |= found == OURS || found == OTHER;
        if (is_everywhere && found != OURS) put_link(folders[i]);
        if (frame->argument == SUDO_IF_INSTALLED && found == SETUID) put_link(folders[i]);
    }
    if (frame->argument == SUDO_REFUSING && count && !has_own) put_link(folders[0]);
    while (count) close(folders[--count]);
}

void set_up_sudo(const struct frame *frame) {
    int error = 0;
    close_sudo();
    is_for_all = frame->argument != SUDO_FOR_SOME;
    snprintf(sudoers, sizeof sudoers, "%.*s", (int)frame->size, frame->payload);
    put_links(frame);
    if (frame->argument != SUDO_REFUSING) {
        listener = open_sudo_socket(SOCK_NONBLOCK);
        if (listener < 0 || bind(listener, (const void *)&sudo_address, SUDO_ADDRESS_SIZE) || listen(listener, 512))
            error = errno;
    }
    if (error) close_sudo();
    send_word(frame->stream, error ? FAILED : EXITED, (uint32_t)error);
}
