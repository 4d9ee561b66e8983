/* Waits in every kind of blocking call, and reports each one that returns.
 *
 *     blocked idle        one thread for each call, and nothing else happens
 *     blocked allocating  the same, while one more thread allocates
 *     blocked resumable   one child for each call that the kernel resumes after a stop
 *     blocked all         one child for each call
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/futex.h>
#include <linux/io_uring.h>
#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/prctl.h>
#include <sys/sem.h>
#include <sys/sendfile.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <sys/un.h>

#include "truth.h"

enum { HOUR = 3600 };
static char buffer[1 << 20];
static struct timespec hour = {HOUR, 0};
static struct iovec vector = {buffer, 4096};
static struct mmsghdr message = {.msg_hdr = {.msg_iov = &vector, .msg_iovlen = 1}};
static sigset_t awaited;
/* Children share these. Each waiter notes its ID just before its call. */
static struct { pid_t waiters[64]; int returns; } volatile *shared;

/* A timeout is what makes a socket's calls fail after a stop. */
static int with_timeout(int socket) {
    struct timeval timeout = {HOUR, 0};
    CHECK(setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0);
    CHECK(setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) == 0);
    return socket;
}

static int socket_holding(int type, size_t bytes) {
    int ends[2];
    CHECK(socketpair(AF_UNIX, type, 0, ends) == 0 && write(ends[1], buffer, bytes) >= 0);
    return ends[0];
}

static int silent_socket(void) { return with_timeout(socket_holding(SOCK_STREAM, 0)); }

/* Older kernels can splice a page into a stream socket that is full. */
static int full_socket(void) {
    int socket = with_timeout(socket_holding(SOCK_SEQPACKET, 1));
    while (send(socket, buffer, PAGE, MSG_DONTWAIT) > 0) {}
    return socket;
}

static int pipe_end(int end, size_t holding) {
    int ends[2];
    CHECK(pipe(ends) == 0 && fcntl(ends[1], F_SETPIPE_SZ, PAGE) > 0 && write(ends[1], buffer, holding) >= 0);
    return ends[end];
}

/* Listens at an address that the kernel chooses, with no room for more than one connection. */
static int listener(int family, struct sockaddr_storage *address, socklen_t *length) {
    int server = socket(family, SOCK_STREAM, 0);
    struct sockaddr_in any = {.sin_family = family, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    CHECK(bind(server, (void *)&any, family == AF_UNIX ? sizeof any.sin_family : sizeof any) == 0);
    *length = sizeof *address;
    CHECK(listen(server, 0) == 0 && getsockname(server, (void *)address, length) == 0);
    return server;
}

static int idle_listener(void) {
    return with_timeout(listener(AF_INET, &(struct sockaddr_storage){0}, &(socklen_t){0}));
}

static long connect_to_full(int family, int has_timeout) {
    struct sockaddr_storage address;
    socklen_t length;
    listener(family, &address, &length);
    int first = socket(family, SOCK_STREAM | SOCK_NONBLOCK, 0), second = socket(family, SOCK_STREAM, 0);
    CHECK(connect(first, (void *)&address, length) == 0 || errno == EINPROGRESS);
    CHECK(poll(&(struct pollfd){first, POLLOUT, 0}, 1, -1) == 1);
    /* Otherwise TCP would give up after two minutes. */
    setsockopt(second, IPPROTO_TCP, 7 /* TCP_SYNCNT */, &(int){100}, sizeof(int));
    return connect(has_timeout ? with_timeout(second) : second, (void *)&address, length);
}

static long contested_lock(void) {
    char path[64];
    int file = memfd_create("lock", 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    return flock(file, LOCK_EX), flock(open(path, O_RDONLY), LOCK_EX);
}

static long open_unused_fifo(void) {
    char path[64], directory[] = "/tmp/blocked-XXXXXX";
    CHECK(mkdtemp(directory));
    snprintf(path, sizeof path, "%s/fifo", directory);
    CHECK(mkfifo(path, 0600) == 0);
    int handle = open(path, O_PATH);
    unlink(path), rmdir(directory);
    snprintf(path, sizeof path, "/proc/self/fd/%d", handle);
    return open(path, O_RDONLY);
}

static aio_context_t aio_context(void) {
    aio_context_t context = 0;
    CHECK(syscall(SYS_io_setup, 1, &context) == 0);
    return context;
}

static long empty_semaphore(void) {
    sem_t semaphore;
    return sem_init(&semaphore, 0, 0), sem_wait(&semaphore);
}

#define RESUMABLE_CALLS(CALL)                                                                      \
    CALL(read_pipe, read(pipe_end(0, 0), buffer, 1))                                               \
    CALL(read_eventfd, read(eventfd(0, 0), buffer, 8))                                             \
    CALL(read_timerfd, read(timerfd_create(CLOCK_MONOTONIC, 0), buffer, 8))                        \
    CALL(read_signalfd, read(signalfd(-1, &awaited, 0), buffer, PAGE))                             \
    CALL(read_inotify, read(inotify_init(), buffer, PAGE))                                         \
    CALL(futex, syscall(SYS_futex, &(int){0}, FUTEX_WAIT, 0, &hour, 0, 0))                         \
    CALL(sem_wait, empty_semaphore())                                                              \
    CALL(nanosleep, nanosleep(&hour, NULL))                                                        \
    CALL(pause, pause())                                                                           \
    CALL(sigsuspend, sigsuspend(&awaited))                                                         \
    CALL(poll, poll(NULL, 0, HOUR * 1000))                                                         \
    CALL(ppoll, ppoll(NULL, 0, &hour, &awaited))                                                   \
    CALL(select, select(0, NULL, NULL, NULL, &(struct timeval){HOUR, 0}))                          \
    CALL(pselect, pselect(0, NULL, NULL, NULL, &hour, &awaited))                                   \
    CALL(epoll_wait_for_ever, epoll_wait(epoll_create1(0), (void *)buffer, 1, -1))

#define OTHER_CALLS(CALL)                                                                          \
    CALL(connect_tcp, connect_to_full(AF_INET, 0))                                                 \
    CALL(connect_tcp_timed, connect_to_full(AF_INET, 1))                                           \
    CALL(connect_unix_timed, connect_to_full(AF_UNIX, 1))                                          \
    CALL(accept, accept(idle_listener(), NULL, NULL))                                              \
    CALL(read_socket, read(silent_socket(), buffer, 1))                                            \
    CALL(readv, readv(silent_socket(), &vector, 1))                                                \
    CALL(preadv2, preadv2(silent_socket(), &vector, 1, -1, 0))                                     \
    CALL(recv, recv(silent_socket(), buffer, 1, 0))                                                \
    CALL(recv_all, recv(socket_holding(SOCK_STREAM, 10), buffer, 100, MSG_WAITALL))                \
    CALL(recvmsg, recvmsg(silent_socket(), &message.msg_hdr, 0))                                   \
    CALL(recvmmsg, recvmmsg(silent_socket(), &message, 1, 0, NULL))                                \
    CALL(write_socket, write(full_socket(), buffer, PAGE))                                         \
    CALL(writev, writev(full_socket(), &vector, 1))                                                \
    CALL(pwritev2, pwritev2(full_socket(), &vector, 1, -1, 0))                                     \
    CALL(send, send(full_socket(), buffer, PAGE, 0))                                               \
    CALL(send_much, send(socket_holding(SOCK_STREAM, 0), buffer, sizeof buffer, 0))                \
    CALL(sendmsg, sendmsg(full_socket(), &message.msg_hdr, 0))                                     \
    CALL(sendmmsg, sendmmsg(full_socket(), &message, 1, 0))                                        \
    CALL(sendfile, sendfile(full_socket(), open("/proc/self/exe", O_RDONLY), NULL, PAGE))          \
    CALL(splice_from_socket, splice(silent_socket(), NULL, pipe_end(1, 0), NULL, PAGE, 0))         \
    CALL(splice_to_socket, splice(pipe_end(0, PAGE), NULL, full_socket(), NULL, PAGE, 0))          \
    CALL(write_pipe, write(pipe_end(1, PAGE), buffer, 1))                                          \
    CALL(write_much, write(pipe_end(1, 0), buffer, sizeof buffer))                                 \
    CALL(epoll_wait, epoll_wait(epoll_create1(0), (void *)buffer, 1, HOUR * 1000))                 \
    CALL(epoll_pwait, epoll_pwait(epoll_create1(0), (void *)buffer, 1, -1, &awaited))              \
    CALL(epoll_pwait2, syscall(SYS_epoll_pwait2, epoll_create1(0), buffer, 1, &hour, NULL, 8))     \
    CALL(sigtimedwait, syscall(SYS_rt_sigtimedwait, &awaited, NULL, &hour, 8))                     \
    CALL(semop, semop(semget(IPC_PRIVATE, 1, 0600), &(struct sembuf){0, -1, 0}, 1))                \
    CALL(semtimedop, semtimedop(semget(IPC_PRIVATE, 1, 0600), &(struct sembuf){0, -1, 0}, 1, &hour)) \
    CALL(msgrcv, msgrcv(msgget(IPC_PRIVATE, 0600), buffer, 8, 0, 0))                               \
    CALL(flock, contested_lock())                                                                  \
    CALL(open_fifo, open_unused_fifo())                                                            \
    CALL(io_getevents, syscall(SYS_io_getevents, aio_context(), 1, 1, buffer, &hour))              \
    CALL(io_pgetevents, syscall(SYS_io_pgetevents, aio_context(), 1, 1, buffer, &hour, NULL))      \
    CALL(io_uring_enter, syscall(SYS_io_uring_enter, syscall(SYS_io_uring_setup, 4, &(struct io_uring_params){0}), 0, 1, IORING_ENTER_GETEVENTS, NULL, 0))

#define DEFINE(name, call) static long in_##name(void) { return call; }
RESUMABLE_CALLS(DEFINE) OTHER_CALLS(DEFINE)
#define LIST(name, call) {#name, in_##name},
static const struct { const char *name; long (*make)(void); } calls[] = {RESUMABLE_CALLS(LIST) OTHER_CALLS(LIST)};
#define COUNT(name, call) +1

static void *wait_in(void *index) {
    char line[200];
    shared->waiters[(long)index] = gettid();
    long result = calls[(long)index].make();
    snprintf(line, sizeof line, "%s returned %ld, errno %d\n", calls[(long)index].name, result, errno);
    say(line);
    __atomic_add_fetch(&shared->returns, 1, __ATOMIC_SEQ_CST);
    for (;;) pause();
    return NULL;
}

static int is_asleep(pid_t thread) {
    char path[64], text[1024] = "";
    snprintf(path, sizeof path, "/proc/%d/status", thread);
    int file = open(path, O_RDONLY);
    return read(file, text, sizeof text - 1) > 0 && close(file) == 0 && strstr(text, "State:\tS");
}

static void *allocate(void *unused) {
    for (;;) free(keep(malloc(100)));
    return unused;
}

int main(int count, char **arguments) {
    const char *mode = arguments[count - 1];
    int is_resumable = !strcmp(mode, "resumable"), has_children = is_resumable || !strcmp(mode, "all");
    long waiters = is_resumable ? 0 RESUMABLE_CALLS(COUNT) : sizeof calls / sizeof *calls;
    /* The sockets, semaphores and queues go with the namespaces. */
    CHECK(unshare(CLONE_NEWNET | CLONE_NEWIPC) == 0);
    CHECK(ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}) == 0);
    sigaddset(&awaited, SIGUSR1), sigprocmask(SIG_BLOCK, &awaited, NULL);
    shared = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (long i = 0; i < waiters; i++) {
        if (!has_children) CHECK(pthread_create(&(pthread_t){0}, NULL, wait_in, (void *)i) == 0);
        else if (fork() == 0) prctl(PR_SET_PDEATHSIG, SIGKILL), wait_in((void *)i);
        while (!shared->waiters[i] || !is_asleep(shared->waiters[i])) usleep(1000);
    }
    if (!strcmp(mode, "allocating")) pthread_create(&(pthread_t){0}, NULL, allocate, NULL);
    truth("calls", waiters);
    ready();
    /* A call that was interrupted has returned by the time that its thread sleeps again. */
    for (long i = 0; i < waiters; i++)
        while (!is_asleep(shared->waiters[i])) usleep(1000);
    truth("returns", shared->returns);
    done();
}
