package app;

import java.io.BufferedInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.lang.reflect.Field;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.util.zip.Deflater;
import sun.misc.Unsafe;

/**
 * A service with many threads, whose every request allocates and frees native memory.
 *
 * <p>It listens on loopback and prints "ready PORT". For each line that it receives, it compresses a
 * page and answers "ok BYTES". Each of its 200 threads serves one connection at a time. Given a number
 * as its argument, it also leaks that many KiB a second, with or without requests.
 */
public final class Service {
    private static final int THREADS = 200;
    private static final int LEAKS_PER_SECOND = 16;
    private static final byte[] PAGE = page();

    public static void main(String[] arguments) throws Exception {
        long leakedPerSecond = arguments.length > 0 ? 1024 * Long.parseLong(arguments[0]) : 0;
        ServerSocket listener = new ServerSocket(0, THREADS, InetAddress.getByName("127.0.0.1"));
        for (int i = 0; i < THREADS; i++) {
            new Thread(() -> serve(listener), "worker-" + i).start();
        }
        Field field = Unsafe.class.getDeclaredField("theUnsafe");
        field.setAccessible(true);
        Unsafe unsafe = (Unsafe) field.get(null);
        System.out.println("ready " + listener.getLocalPort());
        while (leakedPerSecond > 0) {
            leak(unsafe, leakedPerSecond / LEAKS_PER_SECOND);
            Thread.sleep(1000 / LEAKS_PER_SECOND);
        }
    }

    /** The block is filled, so that the leak shows in resident memory too. */
    private static void leak(Unsafe unsafe, long bytes) {
        unsafe.setMemory(unsafe.allocateMemory(bytes), bytes, (byte) 1);
    }

    private static void serve(ServerSocket listener) {
        byte[] compressed = new byte[2 * PAGE.length];
        while (true) {
            try (Socket connection = listener.accept()) {
                connection.setTcpNoDelay(true);
                InputStream input = new BufferedInputStream(connection.getInputStream());
                OutputStream output = connection.getOutputStream();
                for (int next = input.read(); next >= 0; next = input.read()) {
                    if (next == '\n') {
                        String answer = "ok " + compress(compressed) + "\n";
                        output.write(answer.getBytes(StandardCharsets.US_ASCII));
                    }
                }
            } catch (IOException error) {
                System.err.println("a connection failed: " + error);
            }
        }
    }

    /** A Deflater takes about 256 KiB from malloc, in several blocks, which {@code end} frees. */
    private static int compress(byte[] compressed) {
        Deflater deflater = new Deflater();
        try {
            deflater.setInput(PAGE);
            deflater.finish();
            return deflater.deflate(compressed);
        } finally {
            deflater.end();
        }
    }

    private static byte[] page() {
        StringBuilder text = new StringBuilder();
        for (int i = 0; i < 60; i++) {
            text.append("{\"id\": ").append(i * 7919).append(", \"name\": \"item ").append(i).append("\"}\n");
        }
        return text.toString().getBytes(StandardCharsets.US_ASCII);
    }
}
